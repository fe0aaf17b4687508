"""Rollouts of small dense decoders, with every token of a burst drawn on the card."""
