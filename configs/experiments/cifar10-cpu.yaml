# A published ResNet-20 under both papers' attacks, small enough for two cores.
# docs/results.md says which files --data-dir must hold.
data:
  source: cifar10/test.npz
  train_source: cifar10/train.npz
  shuffle: false
  fit: 2400
  calibration: 600
  reference: 1000

classifier:
  architecture: resnet20
  checkpoint: cifar10/resnet20-12fca82f.th
  mean: &mean [0.485, 0.456, 0.406]
  std: &std [0.229, 0.224, 0.225]
witness: {architecture: resnet20, checkpoint: cifar10/resnet20-robust-2.pt, mean: *mean, std: *std}
opinion: {size: 140}

# The paper's recipe on a tenth of its images; momentum makes up for the tenfold fewer steps.
shallow: {images: 5000, epochs: 100, batch_size: 500, momentum: 0.9, validations: 1, attack: {eps: 0.125}}
inpainter: {width: 16, epochs: 4, batch_size: 32, validations: 2}
libre: {images: 6000, epochs: 1, batch_size: 32}
score_network: {images: 6000, epochs: 2, batch_size: 32, validations: 1}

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
  eps:
  margin:
  fusion:
  fusion-cheap: {kind: fusion, members: cheap}
  # DSS's Table 3. This c carried over best from FGSM on the calibration split.
  dss-logit: {kind: dss, space: logit}
  dss-logit+fs+jtla: {kind: fusion, members: [dss-logit, fs, jtla], head: logistic, c: 0.001}
  witness:
  novelty:
  fusion-witness: {kind: fusion, members: [margin, nss, mahalanobis, fs, dss, witness]}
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
  veto-attack-free: {kind: veto, members: attack-free}
  agree-all:
  agree-trimmed:
  mean-all:
  max-all:
  shallow-mean: {kind: mean-all, members: [shallow-ace, shallow-kl, shallow-fr, shallow-gini]}

# Two processes use two cores better than two threads do.
trainer: {accelerator: cpu, devices: 2}
batch_size: 25
fitting: {base: mixture}  # 8-bit, as all that reaches a guard; the suites keep the papers' floats
guard: {detector: veto}
cache_attacks: true

suites:
  mead:
    base: mead-light
    images: 200
    leave_families_out: true
    detectors:
      [agree, shallow-mean, dss, nss, fs, mahalanobis, margin, fusion, fusion-cheap, agree-all,
       agree-trimmed, mean-all, max-all, witness, novelty, fusion-witness, fusion-one-pass, veto,
       veto-attack-free]
  dss:
    base: dss-light
    images: 500
    transfer_from: fgsm
    detectors:
      [agree, shallow-mean, dss, nss, fs, kdbu, lid, mahalanobis, jtla, libre, eps, margin, fusion,
       fusion-cheap, dss-logit, dss-logit+fs+jtla, agree-all, agree-trimmed, mean-all, max-all]

study:
  title: Both papers' attacks on a ResNet-20 (AGREE's Table 2; DSS's Tables 1 and 3)
  differences: >-
    A ResNet-20, where the papers have ResNet-18, VGG19 and ResNet-50. Lighter attacks on a few hundred
    images, and small networks, briefly trained. Under MEAD, NSS learns from a mixture of attacks,
    where the paper's learns from one.
  published: [agree-cifar10, dss-cifar10-vgg19, dss-cifar10-resnet50]
