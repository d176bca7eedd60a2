"""The inputs of embedders and classifiers, which are taken whole: texts and pairs, cut to fit."""
