"""Operations that are built from the primitives, and so need no derivative and no code in any back end."""
