# Points from a ring of 2-D Gaussians, each with a noise vector, for model=unroll_gan.
#   launch model=unroll_gan data.modes=4
_target_: tightfit.engine.data.synthetic.gaussians
modes: 8
noise: ${oc.select:model.noise,256}
samples: 25600
val_samples: 0
