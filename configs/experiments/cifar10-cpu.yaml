# A published ResNet-20 under both papers' attacks, and a guard for it, small enough for two cores.
data: {source: cifar10, content_order: true, fit: 2400, calibration: 600, reference: 1000}

# Yerlan Idelbayev's network.
classifier:
  architecture: resnet20
  checkpoint: https://github.com/akamaster/pytorch_resnet_cifar10/raw/master/pretrained_models/resnet20-12fca82f.th#sha256=12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
witness: {epochs: 2, batch_size: 64, validations: 2, flip: true}
opinion: {size: 140}

# The paper's recipe on a tenth of its images; momentum makes up for the tenfold fewer steps.
shallow: {images: 5000, epochs: 100, batch_size: 500, momentum: 0.9, validations: 1, attack: {eps: 0.125}}
inpainter: {width: 16, images: 15000, epochs: 4, batch_size: 32, validations: 2}
libre: {images: 6000, epochs: 1, batch_size: 32}

detectors:
  agree:
  dss:
  nss:
  fs:
  kdbu:
  lid:
  mahalanobis:
  jtla:
  libre:
  margin:
  fusion:
  # Feature squeezing with the moves of the logits too, which a saturated softmax hides.
  fs-logistic: {kind: fusion, members: [fs], head: logistic}
  # DSS's Table 3. This c carried over best from FGSM on the calibration split.
  dss-logit: {kind: dss, space: logit}
  dss-logit+fs+jtla: {kind: fusion, members: [dss-logit, fs, jtla], head: logistic, c: 0.001}
  witness:
  novelty:
  fusion-one-pass: {kind: fusion, members: witnessed}
  # The guard. The witness keeps a veto of its own, and the members `together` have another.
  # Offline, the veto goes on without the opinion.
  mottle: {scale: 1}
  fs-cheap: {kind: fs, squeezers: [depth, median]}
  fusion-guard: {kind: fusion, members: [margin, nss, mahalanobis, witness, mottle, fs-cheap]}
  veto:
    members: [witness, fusion-guard, opinion, mottle, novelty]
    together: [fusion-guard, opinion, mottle]
    shares: {witness: 2, fusion-guard: 0.6, opinion: 0.6, mottle: 0.4, novelty: 0.1}
  veto-one-pass: {kind: veto, members: [witness, fusion-one-pass, novelty]}
  veto-attack-free: {kind: veto, members: attack-free}

# Two processes use two cores better than two threads do.
trainer: {accelerator: cpu, devices: 2, precision: auto}
batch_size: 25
fitting: {base: mixture}  # 8-bit, as all that reaches a guard; the suites keep the papers' floats
guard: {detector: veto}
cache_attacks: true

suites:
  mead:
    base: mead-light
    images: 100
    leave_families_out: true
    detectors: [veto, veto-one-pass, veto-attack-free, agree]
  dss:
    base: dss-light
    images: 400
    transfer_from: fgsm
    detectors:
      [dss, nss, fs, fs-logistic, kdbu, lid, mahalanobis, jtla, libre, margin, fusion, dss-logit,
       dss-logit+fs+jtla]
  # A smooth attack, which no head is fitted on.
  smooth:
    images: 300
    quantize: true
    detectors: [veto, veto-one-pass]
    groups:
      linf-4: {attack: ti-fgsm, eps: 4/255}

study:
  title: Both papers' attacks on a ResNet-20 (AGREE's Table 2; DSS's Tables 1 and 3)
  differences: >-
    A ResNet-20, where the papers have ResNet-18, VGG19 and ResNet-50. Lighter attacks on a few hundred
    images, and small networks, briefly trained. Under MEAD, NSS learns from a mixture of attacks,
    where the paper's learns from one.
  published: [agree-cifar10, dss-cifar10-vgg19, dss-cifar10-resnet50]
