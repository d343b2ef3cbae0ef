# A table of numbers and categories.
_kind_: csv
path: ???
target: ???         # the column to predict
drop: []            # columns to leave out, such as an id
categorical: []     # columns whose numbers are categories
missing: null       # what stands for a missing value, besides an empty cell; null is NA, N/A, NaN, null, #N/A and ?
date_order: null    # dmy or mdy, for dates such as 01/02/2024; null goes by the column's other dates
test_fraction: 0.0  # hold this part of the rows out for the test
encoding: utf-8
decimal: null       # the decimal mark; null goes by the file's numbers
batch_size: 32      # of one update, over all ranks and micro-batches
drop_last: false    # leave out an epoch's short last batch
val_fraction: 0.2   # hold this part of the training data out for validation
folds: null         # for cross-validation: divide the training data into this many folds
fold: null          # and validate on this one, counted from 0
sampler: shuffle    # or balanced, or a sampler's _target_
root: data
workers: 0          # loader processes, for data=custom and image_folder
