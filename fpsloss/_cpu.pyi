INSTRUCTION_SETS: tuple[str, ...]
TILE_QUERIES: int
KEEP_WHOLE_DIM: int

def run(*job: object) -> None: ...
