# An image folder of grey 28 x 28 images, normalized as MNIST is.
#   launch model=cnn data=mnist_folder data.root=DIR workers=2
_target_: tightfit.engine.data.folder.image_folder
root: null                                    # holds train/ and, optionally, val/
size: 28
crop: false                                   # true resizes and crops images to that size; false takes them as stored
augment: null                                 # such as [crop,color], or none; null is [crop,flip] under crop=true
channels: 1                                   # 3 is colour, 1 grey
classes: ${oc.select:model.num_classes,null}  # more classes than this is an error
