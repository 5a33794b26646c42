"""Where the labels of image files come from: the names of their folders, or a table."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from taskscope.core.errors import InputError
from taskscope.io.folders import Folder, Listing, Zip, composed, is_image_name
from taskscope.io.guards import counted, listed
from taskscope.io.tables import Table, parse_table
from taskscope.io.text import decode_text

SPLIT_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "t10k"),
}
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_FILE_HEADINGS = (
    *("file", "file_name", "file_path", "path", "image", "image_name", "image_path", "image_file", "image_id"),
    *("img", "files", "images", "name", "id"),
)
_LABEL_HEADINGS = ("label", "class", "class_name", "category", "labels", "target", "diagnosis", "class_id", "y")
_SPLIT_HEADINGS = ("split", "subset", "set", "partition")
_LAYOUT = "Put each class's images in a folder of its own, or give a CSV with the columns file and label."


@dataclass
class Labelling:
    """A class, and a split or "", for each picture."""

    files: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, file: str, class_name: str, split: str) -> None:
        self.files.append(file)
        self.classes.append(composed(class_name))
        self.splits.append(split)


def split_named(name: str) -> str:
    """The split that a word of `name` stands for, or ""."""
    words = set(re.findall(r"t10k|[a-z]+", name.lower()))
    return next((split for split, spellings in SPLIT_SPELLINGS.items() if words.intersection(spellings)), "")


def label_tree(tree: Folder | Zip, listing: Listing) -> Labelling:
    """By class folders where there are any, and else by the one table among the files."""
    if not listing.images:
        raise InputError(f"{tree.path} holds no PNG, JPEG, TIFF, BMP, GIF, WebP or PNM images. {_LAYOUT}")
    labelling = _label_by_folders(tree, listing)
    if len(set(labelling.classes)) > 1:
        return labelling
    tables = [name for name in listing.others if name.lower().endswith(TABLE_SUFFIXES[:2])]
    if len(tables) == 1:
        return label_by_table(tree, listing, tables[0])
    if tables:
        raise InputError(
            f"{tree.path} has no class folders, and several tables: {listed(tables)}. Give one as the source."
        )
    raise InputError(f"{tree.path} has {counted(len(listing.images), 'image')}, but not two classes. {_LAYOUT}")


def _label_by_folders(tree: Folder | Zip, listing: Listing) -> Labelling:
    children: dict[str, list[str]] = defaultdict(list)
    for folder in listing.folders:
        children[folder.rpartition("/")[0]].append(folder)
    images: dict[str, list[str]] = defaultdict(list)
    for name in listing.images:
        for slash in re.finditer("/", name):
            images[name[: slash.start()]].append(name)

    def unwrapped(folder: str) -> str:
        filled = [child for child in children[folder] if images[child]]
        return (
            unwrapped(filled[0])
            if len(filled) == 1
            and len(images[filled[0]]) == sum(len(images[inner]) for inner in children[filled[0]]) + _loose(filled[0])
            and children[filled[0]]
            else folder
        )

    def _loose(folder: str) -> int:
        return len(images[folder]) - sum(len(images[inner]) for inner in children[folder])

    root = unwrapped("")
    splits = {folder: split_named(_last(folder)) for folder in children[root]}
    # A folder "train" with pictures of its own is a class of vehicles.
    if any(split == "train" and children[folder] for folder, split in splits.items()):
        roots = {unwrapped(folder): split for folder, split in splits.items() if split}
    elif set(splits.values()) >= {"train", "test"} and all(splits.values()):
        return Labelling()
    else:
        roots = {root: ""}
    labelling = Labelling(notes=listing.notes())
    for parent, split in roots.items():
        for folder in children[parent]:
            for name in images[folder]:
                labelling.add(name, _last(folder), split)
    filled = set(labelling.classes)
    empty = [folder for parent in roots for folder in children[parent] if composed(_last(folder)) not in filled]
    if empty and (len(filled) > 1 or not any(name.lower().endswith(".csv") for name in listing.others)):
        raise InputError(
            f"The class folder {listed(empty)} in {tree.path} is empty of images. Add its images, or remove it."
        )
    _note_unlabelled(labelling, listing, "outside the class folders")
    return labelling


def label_by_table(tree: Folder | Zip, listing: Listing, name: str) -> Labelling:
    """By the table `name`. Its file names may lack their folder or their suffix, if only one image fits."""
    with tree.open(name) as file:
        shown = str(tree.path / name)
        table = parse_table(decode_text(file.read(), shown), shown, expect=_FILE_HEADINGS + _LABEL_HEADINGS)
    table, file_column, label_column = _label_columns(table)
    split_column = table.find(*_SPLIT_HEADINGS)
    splits = [""] * len(table) if split_column is None else [split_named(cell) for cell in table.text(split_column)]
    finder = _ImageFinder(tree, listing, name.rpartition("/")[0])
    labelling = Labelling(notes=listing.notes(name))
    for row, (cell, label) in enumerate(zip(table.text(file_column), table.text(label_column), strict=True)):
        found = finder.find(cell)
        if len(found) != 1:
            problem = f"fits several images: {listed(found)}. Give its folder too"
            raise table.error(row, file_column, problem if found else f"is no image in {tree.path}. Correct the name")
        if not label:
            raise table.error(row, label_column, "is empty. Give the image a label, or remove the row")
        if split_column is not None and not splits[row]:
            raise table.error(row, split_column, "names no split. Use train, validation or test")
        labelling.add(found[0], label, splits[row])
    _note_unlabelled(labelling, listing, "that the table doesn't list")
    return labelling


def _label_columns(table: Table) -> tuple[Table, int, int]:
    if table.width == 2:
        if any(map(is_image_name, table.header)):
            lines = [table.lines[0] - 1, *table.lines]
            table = Table(table.name, [], [table.header, *table.rows], lines, table.delimiter)
        for column in (0, 1):
            if is_image_name(table.rows[0][column]):
                return table, column, 1 - column
    return table, table.column(*_FILE_HEADINGS), table.column(*_LABEL_HEADINGS)


class _ImageFinder:
    def __init__(self, tree: Folder | Zip, listing: Listing, folder: str) -> None:
        self._tree, self._prefix = tree, f"{folder}/" if folder else ""
        self._exact = set(listing.images)
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for name in listing.images:
            parts = composed(name).casefold().split("/")
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                self._by_ending[ending].append(name)
                self._by_ending[ending.rpartition(".")[0]].append(name)

    def find(self, cell: str) -> list[str]:
        name = str(PurePosixPath(cell.replace("\\", "/")))
        if self._prefix + name in self._exact:
            return [self._prefix + name]
        if isinstance(self._tree, Folder) and (self._tree.path / name).is_file():
            path = self._tree.path / name
            return [path.relative_to(self._tree.path).as_posix() if path.is_relative_to(self._tree.path) else name]
        return self._by_ending.get(composed(name).casefold(), [])


def _note_unlabelled(labelling: Labelling, listing: Listing, where: str) -> None:
    labelled = set(labelling.files)
    if left := [name for name in listing.images if name not in labelled]:
        labelling.notes.append(f"Skipped {counted(len(left), 'image')} {where}: {listed(left)}.")


def _last(folder: str) -> str:
    return folder.rpartition("/")[2]
