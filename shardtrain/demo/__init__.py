"""The demo trains a miniature model on a made-up data set, to show the product at work with no download."""
