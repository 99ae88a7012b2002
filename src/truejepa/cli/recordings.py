"""`truejepa import`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from truejepa.cli.failure import report_errors
from truejepa.errors import ConfigError

streams = partial(typer.Option, rich_help_panel="Streams")
numbers = partial(typer.Option, rich_help_panel="Actions and state", metavar="KEY[:COLUMNS]")
time = partial(typer.Option, rich_help_panel="Time")
touch = partial(typer.Option, rich_help_panel="Touch")
episodes = partial(typer.Option, rich_help_panel="Episodes")


def import_recordings(
    src: Annotated[
        str,
        typer.Argument(
            help="A directory of videos, images, HDF5, Lance, zarr, LeRobot or React recordings; "
            "one .h5, .hdf5, .lance, .zarr, .zarr.zip or .pt; or hf://OWNER/NAME."
        ),
    ],
    dest: Annotated[Path, typer.Argument(help="A new directory for the shards.")],
    layout: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="folders, lerobot, hdf5, lance, zarr, react-pt or react-video. Default: detected.",
        ),
    ] = None,
    stream: Annotated[
        list[str] | None,
        streams(
            metavar="NAME=KEY",
            help="A stream and its file pattern, column or array, such as view=cam.mp4 or "
            "tactile_left=obs/gel. Repeat it for each stream. Default: the images that SRC has.",
        ),
    ] = None,
    size: Annotated[int, streams(help="Images are resized to this many pixels a side.")] = 64,
    kind: Annotated[
        list[str] | None,
        streams(
            metavar="NAME=KIND", help="camera or tactile. Default: tactile if the name starts with that."
        ),
    ] = None,
    bgr: Annotated[
        list[str] | None, streams(metavar="NAME", help="This stream has red and blue swapped.")
    ] = None,
    rgb: Annotated[
        list[str] | None,
        streams(metavar="NAME", help="Do not swap red and blue, although the layout is BGR."),
    ] = None,
    fit: Annotated[
        list[str] | None,
        streams(metavar="[NAME=]MODE", help="How images become square: stretch (default), crop or pad."),
    ] = None,
    flip: Annotated[
        list[str] | None,
        streams(metavar="[NAME=]AXIS", help="Mirror images: vertical, horizontal, both or none."),
    ] = None,
    pixel_range: Annotated[
        list[str] | None,
        streams(metavar="[NAME=]LOW:HIGH", help="The values that become 0 and 255, for more than 8 bits."),
    ] = None,
    compress: Annotated[bool, streams("--compress", help="Compress the images, without loss.")] = False,
    jpeg_quality: Annotated[
        int | None, streams(help="Compress the images as JPEG of this quality, which loses detail.")
    ] = None,
    lag: Annotated[
        list[str] | None,
        time(metavar="NAME=FRAMES", help="This stream shows each event this many frames late."),
    ] = None,
    rate: Annotated[
        float | None, time(help="Resample to this many frames per second. Default: the lowest recorded rate.")
    ] = None,
    tolerance: Annotated[
        float | None,
        time(metavar="SECONDS", help="The most that two parts of a frame may be apart. Default: one period."),
    ] = None,
    times: Annotated[
        list[str] | None,
        time(
            metavar="[NAME=]KEY",
            help="The timestamps of a stream, or of actions, poses or state. Without NAME, of every row. "
            "Default: video times, time columns, times in file names, and keys named like times.",
        ),
    ] = None,
    time_unit: Annotated[
        str | None, time(help="s, ms, us or ns, for timestamps that state no unit. Default: inferred.")
    ] = None,
    align: Annotated[
        str,
        time(help="time; start, if separate clocks start together; or index, to ignore all times."),
    ] = "time",
    actions: Annotated[
        str | None,
        numbers(help="Each episode's actions, such as log.csv:dx,dy, or none. Default: the format's own."),
    ] = None,
    action_bounds: Annotated[
        str | None, numbers(metavar="LOW:HIGH", help="The range of the actions, such as -1:1 or 0,0:640,480.")
    ] = None,
    poses: Annotated[
        list[str] | None,
        numbers(help="A position, with or without a rotation. Its steps become actions. Repeatable."),
    ] = None,
    rotation: Annotated[
        str | None,
        numbers(
            metavar="FORM[:deg]",
            help="The last 3 columns of a pose of 6: rotvec, or Euler axes such as xyz (fixed) or ZYX "
            "(moving). Default: rotvec if their names say so.",
        ),
    ] = None,
    state: Annotated[str | None, numbers(help="Each episode's true state, used only to evaluate.")] = None,
    angle: Annotated[
        list[str] | None,
        numbers(
            metavar="AXIS",
            help="A state axis, by name or index, that is an angle in radians or degrees. Repeatable. "
            "Default: the axes that wrap around in the data.",
        ),
    ] = None,
    reference: Annotated[
        list[str] | None,
        touch(
            metavar="NAME=SOURCE",
            help="The sensor without contact: an image file, each episode's KEY, or frames such as 12:17. "
            "Default: estimated.",
        ),
    ] = None,
    threshold: Annotated[
        list[str] | None,
        touch(metavar="NAME=VALUE", help="The energy above which a pixel is in contact. Default: estimated."),
    ] = None,
    group_depth: Annotated[
        int | None,
        episodes(
            min=1,
            help="Group by this many directories under SRC. Default: the parent directory, date or task.",
        ),
    ] = None,
    group_by: Annotated[str | None, episodes(metavar="KEY", help="Group by this key's first value.")] = None,
    group_pattern: Annotated[
        str | None,
        episodes(metavar="REGEX", help="Group by what this captures of an episode's id, as in '(.+)_\\d+$'."),
    ] = None,
    trim: Annotated[bool, episodes("--trim", help="Cut each episode to its shortest part.")] = False,
    exportable: Annotated[
        bool, episodes("--exportable", help="Allow this data to leave the machine.")
    ] = False,
) -> None:
    """Turn recordings into shards to train on. If it is interrupted, run it again to resume."""
    from truejepa.data.importers import spool
    from truejepa.data.importers.options import ImportOptions
    from truejepa.data.shards import Shards
    from truejepa.reporting.terminal import out, print_shards

    with report_errors():
        options = ImportOptions.from_options(
            format=layout,
            streams=_parse_pairs("--stream", stream),
            kinds=_parse_pairs("--kind", kind),
            size=size,
            bgr=bgr or (),
            rgb=rgb or (),
            fits=_parse_pairs("--fit", fit, needs_name=False),
            flips=_parse_pairs("--flip", flip, needs_name=False),
            pixel_ranges={
                name: _parse_range("--pixel-range", text)
                for name, text in _parse_pairs("--pixel-range", pixel_range, needs_name=False).items()
            },
            compress=compress,
            jpeg_quality=jpeg_quality,
            times=_parse_pairs("--times", times, needs_name=False),
            time_unit=time_unit,
            align=align,
            tolerance=tolerance,
            lags=_parse_pairs("--lag", lag),
            actions=actions,
            action_bounds=action_bounds
            and [side.split(",") for side in _parse_range("--action-bounds", action_bounds)],
            poses=poses or (),
            rotation=rotation,
            state=state,
            angles=angle or (),
            references=_parse_pairs("--reference", reference),
            thresholds=_parse_pairs("--threshold", threshold),
            group_depth=group_depth,
            group_by=group_by,
            group_pattern=group_pattern,
            rate=rate,
            trim=trim,
            exportable=exportable,
        )
        spool.import_recordings(src, dest, options)
        print_shards(Shards(dest))
        out.print(
            f"\nTrain on it: truejepa train experiment=recordings {shlex.quote(f'data.source={dest}')}",
            soft_wrap=True,
        )


def _parse_range(option: str, text: str) -> list[str]:
    if text.count(":") != 1:
        raise ConfigError(f"Write {option} as LOW:HIGH; got {text!r}.")
    return text.split(":")


def _parse_pairs(option: str, values: list[str] | None, *, needs_name: bool = True) -> dict[str, str]:
    """A value without a name is stored under the empty name."""
    pairs: dict[str, str] = {}
    for text in values or []:
        name, _, value = text.partition("=") if needs_name or "=" in text else ("", "", text)
        if not value or name in pairs:
            raise ConfigError(f"Write {option} as NAME=VALUE, once for each name; got {text!r}.")
        pairs[name] = value
    return pairs
