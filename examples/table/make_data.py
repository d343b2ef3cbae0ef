"""Write scikit-learn's wine table (Forina and others, from the UCI repository) to wine.csv."""

import csv

from sklearn.datasets import load_wine

wine = load_wine()
with open("wine.csv", "w", newline="", encoding="utf-8") as file:
    writer = csv.writer(file)
    writer.writerow([*wine.feature_names, "cultivar"])
    writer.writerows([*row, wine.target_names[label]] for row, label in zip(wine.data, wine.target, strict=True))
