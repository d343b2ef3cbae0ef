"""The kinds of data that need no code: CIFAR-10, Fashion-MNIST, image folders, tables and generated samples."""
