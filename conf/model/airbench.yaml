# A wide, shallow network for small images, after Keller Jordan's airbench.
_kind_: airbench
widths: [64, 256, 256]   # of its blocks, each of which halves the image
views: 6                 # evaluation averages 1 view, 2 mirrored ones, or 6 mirrored and shifted
whiten_on: null          # fit the whitening to this many images drawn at random; null takes the first 1,000
