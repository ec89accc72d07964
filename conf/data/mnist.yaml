# MNIST's handwritten digits, from data.root or downloaded.
#   launch model=cnn data=mnist epochs=2
_target_: tightfit.engine.data.small_images.load
name: mnist
root: null                                    # a folder of the four idx files, gzipped or not; null downloads them
size: 28                                      # another size resizes the images
channels: 1
augment: false                                # true is [crop,flip]: shifts of up to 4 pixels, and flips. Or name others
classes: ${oc.select:model.num_classes,null}  # more classes than this is an error
