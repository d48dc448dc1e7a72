"""The text and the table rows of the ranking of candidate features."""

from distmarkov.ensemble.time import Duration, format_frames
from distmarkov.study.feature_ranking import N_SCORED_PROCESSES, FeatureRanking

RANKING_HEADER = ("rank", "features", "held-out VAMP-2", "standard error", "training VAMP-2", "columns", "used")


def describe_ranking(ranking: FeatureRanking, dt: Duration | None) -> list[str]:
    """Return the paragraphs that state the selected candidate and how the candidates were scored."""
    paragraphs = [f"The study uses {ranking.selected}. {ranking.reason}"]
    if ranking.n_frames:
        paragraphs.append(
            f"Each candidate was scored on the same {ranking.n_frames:,} frames, for its {N_SCORED_PROCESSES} slowest "
            f"processes at a lag of {format_frames(ranking.lag, dt)}. Higher is better. A training score far above the "
            "held-out score means that the candidate has too many columns for the sample."
        )
    return paragraphs


def build_ranking_rows(ranking: FeatureRanking) -> list[tuple[object, ...]]:
    """Return one row for each candidate, with the columns of `RANKING_HEADER`."""
    arrays = (ranking.scores, ranking.standard_errors, ranking.training_scores, ranking.column_counts)
    return [
        (index + 1, label, *(array[index].item() for array in arrays), "yes" if label == ranking.selected else "")
        for index, label in enumerate(ranking.candidates)
    ]
