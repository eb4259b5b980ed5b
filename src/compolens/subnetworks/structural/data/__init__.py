"""A subroutine's examples: their splits, their cue words and their wordings."""
