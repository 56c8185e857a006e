"""Answers of the Hub."""

from shardtrain.utils.model_location import own_answers, relayed_answers

__all__ = ["own_answers", "relayed_answers"]
