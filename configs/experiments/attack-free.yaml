# A guard from your classifier and clean images alone, which need no labels. It tries no attack:
# add `suites` to measure it. The witness's recipe suits small convolutional networks.
data: {source: sample}
batch_size: 32
reference_images: 2000

witness: {epochs: 10, batch_size: 64}
detectors:
  veto: {members: attack-free}

fitting: false
suites: false
