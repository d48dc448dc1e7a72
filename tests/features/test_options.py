"""Validation of feature specifications, and assignment of sites."""

import numpy as np
import pytest

import distmarkov as dm
from distmarkov import features
from distmarkov.errors import DistmarkovError


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        pytest.param("backbone_torsion", "Did you mean 'backbone_torsions'", id="misspelled_name"),
        pytest.param({"name": "distances", "schema": "ca"}, "Did you mean 'scheme'", id="misspelled_option"),
        pytest.param(
            {"name": "distances", "scheme": "closest_heavy"}, "Did you mean 'closest-heavy'", id="misspelled_scheme"
        ),
        pytest.param({"scheme": "ca"}, "has no name", id="missing_name"),
        pytest.param([], "empty", id="empty_list"),
        pytest.param(3, "Unknown feature 3", id="integer_name"),
        pytest.param({"name": "backbone_torsions", "angles": ["chi1"]}, "Unknown angle", id="unknown_angle"),
        pytest.param({"name": "positions", "selection": 5}, "expected a string", id="integer_selection"),
        pytest.param({"name": "positions", "domains": "chain"}, "Did you mean 'chains'", id="misspelled_domains"),
        pytest.param(
            {"name": "positions", "domains": ["resid 1"]}, "names with their selections", id="list_of_domains"
        ),
        pytest.param({"name": "distances", "to": "resid 1", "pairs": []}, "to and pairs", id="exclusive_options"),
        pytest.param({"name": "distances", "pairs": [[1, 2]]}, "pairs of residue names", id="integer_pairs"),
        pytest.param(
            {"name": "distances", "groups": {"a -- b": "all"}},
            "must not be blank or contain",
            id="separator_in_group_name",
        ),
        pytest.param({"name": "distances", "max_columns": 0}, "max_columns.*0", id="zero_max_columns"),
        pytest.param({"name": "distances", "max_columns": 10**9}, "at most", id="excessive_max_columns"),
        pytest.param(
            {"name": "distances", "groups": dict.fromkeys(map(str, range(1500)), "all")},
            "1,124,250 pairs",
            id="too_many_groups",
        ),
        pytest.param({"name": "contacts", "cutoff": 4.5}, "in nm", id="cutoff_in_angstroms"),
        pytest.param({"name": "contacts", "cutoff": "0.4"}, "in nm", id="string_cutoff"),
        pytest.param({"name": "custom", "function": "os:getcwd"}, "runs no code", id="string_function"),
        pytest.param("custom", "expected a Python function", id="missing_function"),
    ],
)
def test_rejects_invalid_specification_without_a_topology(spec, message):
    with pytest.raises(DistmarkovError, match=message):
        features.parse_features(spec)


def test_constructor_rejects_unknown_option():
    with pytest.raises(DistmarkovError, match="Did you mean 'scheme'"):
        features.distances(schema="ca")


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        pytest.param(["distances", "distances"], {}, "more than once", id="duplicate_columns"),
        pytest.param(
            "backbone_torsions", {"selection": "name CA"}, "have no backbone_torsions", id="torsions_without_backbone"
        ),
        pytest.param(
            "secondary_structure", {"selection": "name CA"}, "no secondary structure", id="dssp_without_backbone"
        ),
        pytest.param("distances", {"selection": "resid 0"}, "no pair", id="single_residue"),
        pytest.param(
            features.distances(pairs=[["X:TRP1", "X:LEU55"]]), {}, "Did you mean 'X:LEU5'", id="unknown_residue"
        ),
        pytest.param(features.positions(selection="index 0 1"), {}, "define no orientation", id="two_fit_atoms"),
        pytest.param(
            features.positions(selection="resid 0", domains={"tail": "resid 4"}),
            {},
            "No domain",
            id="domain_outside_selection",
        ),
        pytest.param(None, {"sites": "chain"}, "Did you mean 'chains'", id="misspelled_sites"),
        pytest.param(
            None, {"sites": {"a": "resid 0 1", "b": "resid 1 2"}}, "'a' and 'b' both contain", id="overlapping_sites"
        ),
        pytest.param(lambda t: 1 / 0, {}, "ZeroDivisionError", id="function_raises"),
        pytest.param(lambda t: t.xyz[0], {}, r"shape \(94, 3\)", id="wrong_row_count"),
        pytest.param(lambda t: np.ones((len(t), len(t))), {}, "same columns in every call", id="varying_column_count"),
        pytest.param(lambda t: np.full(len(t), np.nan), {}, "NaN", id="nan_values"),
        pytest.param(lambda t: t.xyz[:, 0] - t.xyz[0, 0], {}, "each frame independently", id="frames_not_independent"),
        pytest.param(
            features.custom(lambda t: t.xyz[:, 0], columns="x"),
            {},
            r"3 columns, but len\(columns\)=1",
            id="too_few_column_names",
        ),
    ],
)
def test_rejects_feature_that_is_invalid_for_the_system(featurize, peptide, spec, options, message):
    with pytest.raises(DistmarkovError, match=message):
        featurize(spec, peptide, **options)


def test_rejects_reference_without_fit_atoms_or_coordinates(featurize, data_directory, peptide):
    with pytest.raises(DistmarkovError, match="lacks 44 of the atoms"):
        featurize(features.positions(reference=data_directory / "formats/native.pdb"), peptide)
    with pytest.raises(DistmarkovError, match="no coordinates"):
        featurize(features.positions(reference=data_directory / "formats/alanine-dipeptide-explicit.prmtop"), peptide)


def test_rejects_coordinates_and_boxes_of_wrong_shape(featurize, peptide):
    _, featurizer = featurize(None, peptide)
    for xyz, boxes in [(peptide.xyz[:, :50], None), (peptide.xyz, peptide.unitcell_vectors[:2])]:
        with pytest.raises(DistmarkovError, match=r"expected \(frames, 94, 3\)"):
            featurizer(xyz, boxes)
    system = features.load_system(peptide.top)
    with pytest.raises(DistmarkovError, match="no coordinates"):
        features.make_featurizer(None, system)
    with pytest.raises(DistmarkovError, match=r"expected \(94, 3\)"):
        features.make_featurizer(None, system, peptide.xyz)


def test_residues_outside_named_sites_remain_sites(featurize, peptide):
    _, featurizer = featurize(None, peptide, sites={"head": "resSeq 1 2"})
    assert featurizer.sites == ["head"] * 6 + ["X:ALA3"] * 4 + ["X:LEU4"] * 4 + ["X:LEU5"] * 2


def test_joint_site_is_independent_of_pair_order(featurize, peptide):
    pairs = [["X:1", "X:3"], ["X:3", "X:5"], ["X:1", "X:5"]]
    _, featurizer = featurize(features.distances(pairs=pairs), peptide, sites={"ends": "resSeq 1 5"})
    assert featurizer.sites == ["ends -- X:ALA3", "ends -- X:ALA3", "ends"]
    assert features.separable_sites(featurizer.sites) == ["ends -- X:ALA3", "ends"]


@pytest.mark.slow
def test_joint_sites_do_not_couple_independent_chains(featurize, peptide):
    """Join two copies of a peptide whose conformations are sampled independently."""
    topology = peptide.top.join(peptide.top)
    for chain, name in zip(topology.chains, "AB", strict=True):
        chain.chain_id = name
    rng = np.random.default_rng(0)
    dwell_indices = [np.cumsum(rng.random(20_000) < 0.1) for _ in range(2)]  # each conformation lasts about ten frames
    conformations = peptide[:].center_coordinates().xyz
    first, second = (
        conformations[rng.integers(len(conformations), size=len(indices))[indices]] for indices in dwell_indices
    )
    dimer = type(peptide)(np.hstack([first, second + np.float32([3, 0, 0])]), topology)
    values, featurizer = featurize("distances", dimer, sites="chains")
    assert features.separable_sites(featurizer.sites) == ["A", "B"]

    def compute_max_correlation(sites):
        ens = dm.from_arrays(values, sites=sites)
        return np.abs(np.corrcoef(values.T)[np.ix_(ens.get_site_columns("A"), ens.get_site_columns("B"))]).max()

    assert compute_max_correlation(featurizer.sites) < 0.1
    assert compute_max_correlation([features.get_site_members(site)[0] for site in featurizer.sites]) > 0.2
