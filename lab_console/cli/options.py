"""The arguments and options that several commands share. The engine's settings check their limits."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str | None,
    Argument(
        help="A bundled name, a run directory or a checkpoint file. By default spatial, or the bundled model of --env."
    ),
]
Device = Annotated[str, Option("--device", help="auto, cpu or cuda[:N]. auto keeps short work on the CPU.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]
Ascii = Annotated[bool, Option("--ascii", help="Draw with ASCII only.")]
Seed = Annotated[int | None, Option("--seed", help="The seed of all random draws.")]
Doors = Annotated[str | None, Option("--doors", metavar="D,D", help="Door heights, such as 0.1,0.5.")]

# Where episodes take place.
Door = Annotated[str | None, Option("--door", metavar="D", help="The door's height (0.5), or several as 0.2,0.8.")]
RoomName = Annotated[str | None, Option("--room", help="A room file, a bundled room or maze:SEED.")]
Env = Annotated[
    str | None,
    Option(
        "--env",
        metavar="ENV",
        help="A preset of lab envs, a Gymnasium id, file.py:make_env or a TOML file. "
        "By default the preset that the model was trained on, if any.",
    ),
]
EnvWorkers = Annotated[
    int | None, Option("--workers", min=1, max=256, help="Processes that --env runs in. By default one for each core.")
]
Start = Annotated[str | None, Option("--start", metavar="X,Y", help="Left out, it is drawn at random.")]
Goal = Annotated[str | None, Option("--goal", metavar="X,Y", help="Left out, it is drawn at random.")]
EpisodeIndex = Annotated[int, Option("--trip", min=0, max=10**9, help="Which trip of lab eval with this seed.")]

# The episodes of an evaluation.
EvalDoors = Annotated[
    str | None, Option("--doors", "--door", metavar="D,D", help="Door heights. By default 0.1, 0.2 .. 0.9.")
]
EvalRooms = Annotated[
    list[str] | None, Option("--room", help="A room file, a bundled room, maze:SEED or maze:FIRST-LAST. Repeatable.")
]
EpisodeCount = Annotated[
    int | None, Option("--trips", help="Trips (episodes) for each door, room or environment (24).")
]
EvalSeed = Annotated[int | None, Option("--seed", help="The seed of the trips and the planner (100).")]

# Planning.
Measure = Annotated[
    str | None,
    Option("--measure", help="Cost function: wavefront, code, closest, experience, walking, straight or file.py:Name."),
]
Planner = Annotated[str | None, Option("--planner", help="greedy, cem, cem-reduced, mppi, random or file.py:Name.")]
Samples = Annotated[int | None, Option("--samples", help="Action sequences tried in a round.")]
Horizon = Annotated[int | None, Option("--horizon", help="Actions in a sequence.")]
Rounds = Annotated[int | None, Option("--rounds", help="Iterations of the planner for each plan.")]
Elites = Annotated[int | None, Option("--elites", help="Sequences that CEM refits to.")]
Lambda = Annotated[float | None, Option("--lambda", help="MPPI weighs sequences by exp(-cost / lambda).")]
Grid = Annotated[
    int | None, Option("--grid", help="Cells a side of the grid that walking and straight decode to (32).")
]
Walk = Annotated[int | None, Option("--walk", help="Real steps that experience explores each room for (5000).")]
