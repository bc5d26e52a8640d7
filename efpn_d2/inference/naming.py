"""Naming each image's results, so that none takes the place of another's, or of a user's own file."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from efpn_d2.core.outputs import numbered
from efpn_d2.images.finding import Place, naming_path


def unique_names(
    places: Sequence[Place], is_free: Callable[[Place, str], bool] = lambda place, name: True
) -> list[str]:
    """Each file's stem; or, where that clashes or is not free, its folder, name and if need be a number.

    Names that differ only in letter case clash too, as they do on Windows and macOS.
    """
    paths = list(map(naming_path, places))
    stems = Counter(path.stem.casefold() for path in paths)
    taken = {stem for stem, count in stems.items() if count == 1}
    candidates: dict[str, Iterator[str]] = {}  # kept, so that many clashes cost no more each than one
    names = []
    for place, path in zip(places, paths):
        name = path.stem
        if stems[name.casefold()] > 1 or not is_free(place, name):
            long_name = f"{path.parent.name}_{path.stem}_{path.suffix[1:]}"
            for name in candidates.setdefault(long_name, numbered(long_name)):
                if name.casefold() not in taken and is_free(place, name):
                    break
            taken.add(name.casefold())
        names.append(name)
    return names
