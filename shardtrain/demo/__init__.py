"""The demo: a miniature model trained on made-up data, to show the product at work with no download."""
