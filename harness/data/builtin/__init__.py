"""This package reads the data that needs no code: CIFAR-10, Fashion-MNIST, image folders, tables and toy sets."""
