"""Formulas to and from text: the parser of `Genred`, and the printed forms that people read."""
