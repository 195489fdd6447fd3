"""Figures of the losses' behaviour, computed with the loss functions themselves."""
