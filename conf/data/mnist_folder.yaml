# An image folder of grey 28 x 28 images, normalized as MNIST is.
#   launch model=cnn data=mnist_folder data.root=DIR workers=2
_target_: tightfit.engine.data.folder.image_folder
root: null                                    # holds train/ and, optionally, val/
size: 28
crop: false                                   # true: random crops and flips, centre crops for val; false: as stored
channels: 1                                   # 3 is colour, 1 grey
classes: ${oc.select:model.num_classes,null}  # more classes than this is an error
