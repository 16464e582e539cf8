"""`study objectives`: what each fine-tuning objective that needs no annotations gains."""

from worldmodel.pipeline.studies import policies
from worldmodel.pipeline.studies.common import Options, Record, gather, publish

SEEDS = 2
SETUPS = ["sepsis-2000", "icu-sepsis", "sepsis"]
OBJECTIVES = {policies.OURS: "dr", "weighted IS": "wis"}


def replicate(job: policies.Job, options: Options) -> list[Record]:
    return policies.score(job, options, OBJECTIVES)


def run(options: Options) -> str:
    jobs = [policies.Job(name, seed) for seed in range(options.seeds or SEEDS) for name in SETUPS]
    # In a folder of their own, since `study policies` has jobs of the same names.
    records = gather(replicate, jobs, options._replace(out=options.out / "objectives"))
    return publish(options.out, [policies.tabulate(records)], {})
