# An image folder of 512 x 512 images, normalized and otherwise untouched.
#   launch model=tv_resnet50 data=highres data.root=DIR workers=2
_target_: tightfit.engine.data.folder.image_folder
root: null                                    # holds train/ and, optionally, val/
size: 512
crop: false                                   # true resizes and crops images to that size; false takes them as stored
augment: null                                 # such as [crop,color], or none; null is [crop,flip] under crop=true
channels: 3                                   # 3 is colour, 1 grey
classes: ${oc.select:model.num_classes,null}  # more classes than this is an error
