"""When `nn.PCA` refreshes its basis."""


def schedule(batches: int, every: int, has_few_rows: bool, has_nulls: bool) -> tuple[bool, int]:
    """Tell whether a refresh is due after so many batches, and how many calls need not ask again.

    A basis from too few rows is refreshed at each batch. Null components may be there to stay, so
    they are looked at again only as the batches double.
    """
    if has_few_rows:
        return True, 1
    is_regular, is_doubled = batches % every == 0, batches.bit_count() <= 1
    until_regular, until_doubled = every - batches % every, 2 ** batches.bit_length() - batches
    # Whether a refresh leaves nulls shows only at the next look.
    wait = min(until_regular, until_doubled) if has_nulls or is_regular else until_regular
    return is_regular or (has_nulls and is_doubled), wait
