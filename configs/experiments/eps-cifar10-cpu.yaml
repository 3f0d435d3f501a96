# EPS with a pretrained diffusion model under DSS's six attacks, small enough for two cores.
# It needs `pip install diffusers`, and downloads the model's 143 MB.
data: {source: cifar10, content_order: true, fit: 25, calibration: 50, reference: 300}

classifier:
  architecture: resnet20
  checkpoint: https://github.com/akamaster/pytorch_resnet_cifar10/raw/master/pretrained_models/resnet20-12fca82f.th#sha256=12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
score_network: {architecture: google/ddpm-cifar10-32}

detectors:
  # The model is nearly all of the cost, and four of the paper's 20 times give almost the same score.
  eps: {passes: 4}

# Two processes use two cores better than two threads do.
trainer: {accelerator: cpu, devices: 2}
batch_size: 25
fitting: false  # DSS's protocol fits its own heads
guard: {detector: eps, images: 25}

suites:
  dss: {base: dss-light, images: 200, transfer_from: fgsm}

study:
  title: EPS with a pretrained diffusion model on CIFAR-10 (DSS's Tables 1 and 3)
  differences: >-
    A ResNet-20 replaces the paper's VGG19, and Ho et al.'s DDPM the larger model of Score-SDE. It is
    asked at 4 of the 20 times. The kernel learns from 300 images, where EPS's authors use 10,000.
    The attacks are lighter, on 200 test images.
  published: [dss-cifar10-vgg19]
