"""The constants of the default attack, each with its reason. `docs/auto.md` describes the method.

Those of the stopping rule and of the soft and noisy runs were chosen on the cases in `docs/benchmarks.md`.
"""

from typing import NamedTuple


class SoftRuns(NamedTuple):
    """The ranges of the settings of one kind of PGD with soft gates.

    Attributes:
        widths: Of the gates at the first activation, when the run starts.
        tapers: How many times narrower those at the last activation are.
        steps: The first step, in epsilons.
        noises: The first noise, in lengths of the perturbation; or None for PGD with no noise.
        jitter: `Softness.jitter`.
    """

    widths: tuple[float, float]
    tapers: tuple[float, float]
    steps: tuple[float, float]
    noises: tuple[float, float] | None = None
    jitter: float = 0.0


# Limits on the user's settings.

MAX_BUDGET = 10_000
"""This is far beyond any useful effort, so that a mistyped budget is refused."""

# The lengths of runs, in queries. A run of n steps takes n + 1, as its start is a query too.

OPENING_QUERIES = 11
"""Ten steps break nearly all of the examples that any attack can."""
PROBE_QUERIES = 3
"""Two steps towards a wrong class show how reachable it is far better than its clean logit does."""
FROM_BREAK_QUERIES = 21
"""A break at a larger epsilon is usually close to one at the next smaller epsilon, so a short run is
enough."""
FROM_BREAK_NOISE, FROM_BREAK_STEP = 0.2, 0.3
"""Such a run has little noise and small steps, so that it stays near that break."""
SHORT_QUERIES, NOISY_QUERIES, SQUARE_QUERIES = 41, 101, 401
"""There are few lengths, since the runs of a round must be equally long for its lanes to finish together."""
L1_APGD_QUERIES = 101
"""This is the length that AutoAttack uses."""

# Repeated runs on an example cycle through these settings, since the best ones differ by example. A warm run
# starts from the example's best input so far.

ODI_STEPS = 3
"""A few steps are enough to spread restarts over the model's outputs, and they come out of the run's own."""
OPENING_WIDTHS = (10, 3)
"""The first widths of the soft gates at the first and the last activation, in runs that do not vary them."""
SOFT_SETTINGS = 32
"""Each kind of soft run cycles through this many settings, which are spread evenly over its ranges."""
SOFT = SoftRuns(widths=(3, 20), tapers=(0.3, 30), steps=(0.7, 2))
"""The best width differs tenfold between models. MNIST networks do best if their first layer's is widest, and
residual networks if their last layer's is."""
WIDE = SoftRuns(widths=(20, 300), tapers=(1, 30), steps=(1, 2))
"""Under a threat that a model was not trained for, the units that matter are far from their thresholds."""
WARM_SOFT = SoftRuns(widths=(0.2, 6), tapers=(1, 30), steps=(0.1, 1), jitter=1.0)
"""Narrower gates keep most of what the start had gained, and the jitter leads to a neighbouring maximum."""
WARM_WIDE = SoftRuns(widths=(5, 100), tapers=(3, 100), steps=(0.3, 2), jitter=0.5)
"""The same for the models that need wide gates."""
WARM_FINE = SoftRuns(widths=(0.02, 0.4), tapers=(0.5, 5), steps=(0.01, 0.2), jitter=0.5)
"""Small steps on nearly the true gradient close gaps of a thousandth of a logit."""
L1_STEP_SHARE = 0.2
"""Under L1 a step moves many features by its full size, so runs take this share of the steps above."""
LINF_NOISY = SoftRuns(widths=(2, 30), tapers=(0.3, 10), steps=(0.7, 2), noises=(0.8, 3.5))
"""The noise must reach past the region around the data that adversarial training leaves flat."""
OTHER_NOISY = SoftRuns(widths=(3, 100), tapers=(1, 10), steps=(0.5, 2), noises=(1.5, 12))
"""Under L2 and L1 the same length is spread over more features, so it takes more noise."""
WARM_NOISY = SoftRuns(widths=(0.3, 8), tapers=(0.3, 10), steps=(0.2, 1), noises=(0.3, 2))
"""A warm run needs less noise and smaller steps, or it would lose what its start had gained."""
SQUARE_WINDOWS = ((0.1, 3), (0.01, 0), (0.1, 0.5), (0.003, 0))
"""The `area` and `pace` of warm Square. Small windows refine an input that is already good."""
FRESH_SQUARE_PACE = 4
"""Square from a random start is short, so it goes through the paper's window sizes this much faster."""
SHORT_RANKS = (1, 2, 3, 4, 1, 5, 6, 2, 7, 8, 9)
"""The wrong classes that successive short runs target, where 1 is the class with the best margin so far.
Cheap runs try many classes, which also ranks them."""
NOISY_RANKS, L1_APGD_RANKS = (1, 2, 0, 1, 3, 1, 2, 4, 1, 0, 5), (1, 0, 2)
"""The same for costlier runs, which keep to the best few classes. A rank of 0 is an untargeted run."""

# How passes are shared out.

SOFT_SHARE, NOISY_SHARE = 0.35, 0.35
"""The minimum shares of passes for the runs without noise and those with it. Each kind does best on some
models, and the estimates miss their rare large gains."""
SQUARE_SHARE = 0.1
"""The minimum share of passes for Square, which serves as a check on the gradients."""
LATEST_BREAKS, SHARE_FOR_SQUARE = 10, 0.8
"""Square takes over up to the second value of those runs' shares, in proportion to how many of the latest
breaks it made. The first value is how many breaks are looked at."""
ROUND_UNIT, ROUND_SHARE = 32, 1 / 8
"""A round has a multiple of 32 runs, which fills a CPU's batch, and about this many runs per survivor."""
EXPLORED_SHARE, EXPLORED_SHARE_IF_MASKED = 1 / 6, 1 / 2
"""This share of a round goes to examples chosen at random, in case the margins rank the examples badly."""
MAX_REPEATS = 4
"""The most runs of one arm on one example in a round. More would be planned without knowing how the first
ones ended."""
STALE_PASSES, SIGNIFICANT_GAIN = 2_000, 0.1
"""A warm start is abandoned as a local maximum once this many passes have not closed this share of its
gap."""

# The estimate of each arm's chance of a break.

PRIOR_GAIN, PRIOR_RUNS = 0.05, 4.0
"""The prior: an arm is assumed to have made this many runs, of which one raised the margin by this share of
what the opening did."""
LEAST_OPENING_GAIN = 0.1
"""For that prior, the opening counts as closing at least this share of the gap, in case it got nowhere."""
BREAK_GAIN = 1.5
"""A run stops at a break, which hides how far it could have gone. It counts as gaining this many gaps."""
GAIN_REACH = 2.0
"""Warm runs build on each other, so an arm is worth trying on gaps a few gains wide."""
GAIN_MEMORY, FORGOTTEN_WEIGHT = 0.6, 0.01
"""Gains shrink as examples converge, so each round multiplies the weight of older gains by the first value. A
gain is dropped once its weight falls to the second."""
GAP_GRID = 64
"""Chances are computed at this many gaps and interpolated, to keep planning cheap with many examples."""
CALIBRATION_MEMORY, CALIBRATION_PRIOR = 0.85, 1.0
"""The decay per round, and the initial count, of the breaks found and the breaks expected. Breaks are rare,
so they are remembered for longer than gains."""
MISLEADING_BREAKS, MISLEADING_RATE = 3, 0.1
"""Margins are no longer used to rank examples once this many of the randomly chosen examples, and this share
of them, have been broken."""

# When to stop. The search at an epsilon ends after a stretch of passes with no break. The next four entries
# each ask for a length, and the longest applies.

PASSES_PER_SURVIVOR, MASKED_PASSES_PER_SURVIVOR = 300, 2_000
"""Margins show which examples deserve the passes. With masked gradients they do not, so each needs more."""
SHARED_PASSES, PASSES_ALONE = 60_000, 6_000
"""A few survivors share the first value, up to the second for each, since one break changes the result as
much among few survivors as among many. An example that has just moved down from a larger epsilon also gets
the second."""
PASSES_PER_LATE_BREAK, MOST_LATE_BREAKS = 60_000, 10
"""Each break that the opening missed, up to ten, adds this many passes. Such breaks show that the model has
hard examples, so a long wait for the next may be mere chance."""
PATIENCE = 2.0
"""The stretch is this multiple of the passes before the last break, since a late break shows that others may
come later still."""
IGNORED_SHARE = 0.002
"""Breaks of up to this share of the survivors do not restart the stretch, or a large set would never end."""
MOST_PASSES_PER_SURVIVOR = 30_000
"""The search ends here even if breaks keep coming. AutoAttack spends about 9,700 on a survivor."""
MOST_SHARED_PASSES, MOST_SHARED_EACH = 4_000_000, 100_000
"""With few survivors, that limit is raised to the first value in all, up to the second for each."""

# Signs of masked gradients.

DEAD_SHARE = 0.01
"""A model without masking gives all-zero gradients on a smaller share of the survivors than this."""
LEAST_GAIN_RATIO = 0.03
"""Without masking, two steps gain at least this share of what the gradient predicts for a step of epsilon."""
REVERSAL_WINS = 0.75
"""Steps along the gradient should beat steps against it on this share of the examples. An uninformative
gradient wins 50% of the time."""
REVERSED_EXAMPLES, LEAST_JUDGED = 32, 16
"""The sample size for that test, and the fewest survivors at one epsilon that are worth testing
separately."""
SIGNIFICANT_SHARE, SIGNIFICANT_BREAKS = 0.1, 4
"""Another source of gradients, or Square, counts as better if it wins on this share of the examples. Square
must also break at least this many."""
NEGLIGIBLE_SURVIVORS = 0.02
"""With no more than this share of survivors a better attack could change little, so the result is trusted."""

# Stochastic models.

STOCHASTIC_OPENING_STEPS, STOCHASTIC_OPENING_DRAWS = 50, 2
"""Many steps on few draws settle the easy examples for a fraction of the cost (Gao et al., 2022)."""
STOCHASTIC_STEPS, STOCHASTIC_RESTARTS = 25, 4
"""The main attack is short, since each of its steps costs `eot` gradients."""
STOCHASTIC_SAMPLE, STOCHASTIC_SQUARE_QUERIES, STOCHASTIC_SQUARE_DRAWS = 16, 200, 5
"""The size of the sample on which gradients are tested, and the queries and draws of the cheap Square attack
that they are compared with."""
SQUARE_HELPS, SQUARE_ENDS_TRUST = 0.25, 0.5
"""If Square beats the gradients on more than the first share of the sample, it runs on all examples. Above
the second share, the result is not trusted."""

# Schedules in stages, each about as long as all before it.

MOST_STAGES = 4
"""At a budget of 1, this bounds the cost at eight times that of the first stage."""
SIGMA_ZERO_TARGETS = 1
"""Under L0, sigma-zero only opens the search. The stages after it target the other wrong classes."""
PIXEL_SEARCH_QUERIES, PATCH_SEARCH_QUERIES, POSE_RESTARTS = 1000, 500, 3
"""The size of the gradient-free part of a first stage, which costs about as much as the part before it."""
WARNING_YIELD, WARNING_BREAKS, FAILING_YIELD, FAILING_BREAKS = 0.02, 2, 0.1, 4
"""If the last stage still breaks the first share and number of examples, there is a warning. At the second
share and number, the result is not trusted."""

# Only for the progress bar.

TYPICAL_QUERIES, TYPICAL_STAGED_QUERIES, PROGRESS_LEAD = 250, 5000, 1.15
"""The total is not known in advance. It is estimated as a typical number of queries per survivor, or as this
multiple of the work so far if that is more."""
