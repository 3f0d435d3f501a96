# DSS's Table 2, in full: `mnist` with longer training, on its whole test split. For GPUs.
base: mnist
harmless: false
batch_size: 500

classifier: {epochs: 10}
inpainter: {width: 16, images: null, epochs: 10, batch_size: 64}
libre: {images: null, epochs: 6}

detectors:
  agree: false
  agree-all: false
  fusion: false
  nss: false
  eps: false
  fs+dss: {kind: fusion, members: [fs, dss], head: logistic}
  kdbu+dss: {kind: fusion, members: [kdbu, dss], head: logistic}
  lid+dss: {kind: fusion, members: [lid, dss], head: logistic}
  mahalanobis+dss: {kind: fusion, members: [mahalanobis, dss], head: logistic}
  jtla+dss: {kind: fusion, members: [jtla, dss], head: logistic}
  libre+dss: {kind: fusion, members: [libre, dss], head: logistic}

guard: {detector: dss}
suites:
  dss: {images: null}

study:
  title: DSS with LeNet on MNIST (Table 2)
  differences: >-
    The paper gives no recipe for the classifier or the inpainter, and no loop count or norm.
    Five-fold cross-validation on 6,000 test images replaces its one split. LID's neighbours come
    from a fixed bank, and the inpainter also removes noise.
  published: mnist
