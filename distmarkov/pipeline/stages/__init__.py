"""The stages of a study, with one module per group. `STAGES` lists them in the order in which they run."""

from distmarkov.pipeline.stages import decomposition, frames, kinetics, models, states

STAGES = [*states.STAGES, *models.STAGES, *decomposition.STAGES, *kinetics.STAGES, *frames.STAGES]
