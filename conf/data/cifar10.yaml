# CIFAR-10, from data.root or downloaded.
#   launch model=resnet20 data=cifar10 epochs=2
_target_: tightfit.engine.data.small_images.load
name: cifar10
root: null                                    # a folder of the Python or binary batches; null downloads them
size: 32                                      # another size resizes the images
channels: 3
augment: true                                 # true is [crop,flip]: shifts of up to 4 pixels, and flips. Or name others
classes: ${oc.select:model.num_classes,null}  # more classes than this is an error
