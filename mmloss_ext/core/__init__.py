"""The building blocks of the losses: options, schedules, reductions and shared formulas."""
