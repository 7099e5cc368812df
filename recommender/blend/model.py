"""The scoring model: a linear unit plus one ReLU hidden layer, with a softmax over the candidates.

Each row of a weight matrix is one unit; row 0 is the linear unit. The columns are the candidate features,
the user features, the bias and the unit's output weight. User features act only through the hidden layer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recommender.blend.context import MAX_CANDIDATES, CandidateFeatures
from recommender.blend.feature_table import (
    CANDIDATE_FEATURE_COUNT,
    FEATURES,
    FORMAT_1_FEATURE_NAMES,
    USER_FEATURE_COUNT,
    Feature,
)
from recommender.native.arrays import Array
from recommender.native.jit import jit_fastmath, jit_inline
from recommender.native.simd import (
    DOUBLE_VECTOR_WIDTH,
    Vector,
    allocate_aligned_zeros,
    broadcast_double_vector,
    load_double_vector,
    maximum,
    store_vector,
)

UNIT_COUNT = 1 + 32
_UNITS_PER_GROUP = 3  # `predict_probabilities` is unrolled: this many units share each load of a feature.
_BIAS_COLUMN = CANDIDATE_FEATURE_COUNT + USER_FEATURE_COUNT
_OUTPUT_COLUMN = _BIAS_COLUMN + 1
_COLUMN_COUNT = _OUTPUT_COLUMN + 1
UNIT_PARAMETER_COUNT = 2  # the columns after the features: the bias and the output weight

assert UNIT_COUNT % _UNITS_PER_GROUP == 0, "UNIT_COUNT must be a whole number of unrolled groups"
assert MAX_CANDIDATES % DOUBLE_VECTOR_WIDTH == 0, "MAX_CANDIDATES must be a whole number of vectors"

_PRIOR_STANDARD_DEVIATION = 0.25
_INITIAL_SQUARED_GRADIENT_SUM = 0.5

_MIN_RELATIVE_SCORE = np.float32(-60)  # relative to the highest score
_EXP_SQUARING_COUNT = 16
_EXP_DIVISOR = 2**_EXP_SQUARING_COUNT

_LEARNING_RATE = np.float32(0.1)
_MAX_GRADIENT_NORM = 3.0
_SQUARED_GRADIENT_DECAY = np.float32(0.9999)  # keeps the effective learning rate from falling to zero
_SQUARED_GRADIENT_EPSILON = np.float32(1e-4)
_MIN_AVERAGING_RATE = 0.002
_GRADIENT_PADDING = 64  # Gradient loops cover a multiple of this many candidates, to avoid scalar remainders.


class Model(NamedTuple):
    """Weights and optimizer state. The three matrices are float32, by unit and column."""

    averaged_weights: Array  # a moving average of `weights`, which has less variance; used for ranking
    weights: Array
    squared_gradient_sums: Array  # AdaGrad's accumulators
    step_count: Array  # one int64

    @classmethod
    def from_prior(cls, features: Sequence[Feature] = FEATURES) -> Model:
        """Return an untrained model with one column for each of `features`.

        Its output weights are 0, so only the linear unit affects scores. The hidden units start with random
        weights for the features of store format 1, and with 0 for any other: adding a feature changes neither
        the other columns nor the hidden outputs of a trained model.
        """
        random_shape = (UNIT_COUNT, len(FORMAT_1_FEATURE_NAMES) + UNIT_PARAMETER_COUNT)
        random_weights = np.random.RandomState(0).normal(0, _PRIOR_STANDARD_DEVIATION, random_shape)
        weights = np.zeros((UNIT_COUNT, len(features) + UNIT_PARAMETER_COUNT), np.float32)
        for column, feature in enumerate(features):
            weights[0, column] = feature.prior
            if feature.name in FORMAT_1_FEATURE_NAMES:
                weights[1:, column] = random_weights[1:, FORMAT_1_FEATURE_NAMES.index(feature.name)]
        bias_column = len(features)
        weights[1:, bias_column] = random_weights[1:, len(FORMAT_1_FEATURE_NAMES)]
        return cls(
            averaged_weights=weights.copy(),
            weights=weights,
            squared_gradient_sums=np.full_like(weights, _INITIAL_SQUARED_GRADIENT_SUM),
            step_count=np.zeros(1, np.int64),
        )


class Activations(NamedTuple):
    """Scratch buffers of the forward and backward passes."""

    unit_outputs: Array  # by unit and candidate; row 0 holds the scores, then the probabilities
    biases: Array  # by unit: the bias plus the weighted user features
    score_gradients: Array  # by candidate
    unit_gradients: Array  # by candidate, for one unit at a time
    weight_gradients: Array  # by unit and column

    @classmethod
    def allocate(cls) -> Activations:
        """Return zeroed buffers for MAX_CANDIDATES candidates."""
        unit_outputs = allocate_aligned_zeros(UNIT_COUNT * MAX_CANDIDATES)
        return cls(
            unit_outputs=unit_outputs.reshape(UNIT_COUNT, MAX_CANDIDATES),
            biases=np.zeros(UNIT_COUNT, np.float32),
            score_gradients=allocate_aligned_zeros(MAX_CANDIDATES),
            unit_gradients=allocate_aligned_zeros(MAX_CANDIDATES),
            weight_gradients=np.zeros((UNIT_COUNT, _COLUMN_COUNT), np.float32),
        )


@jit_fastmath
def predict_probabilities(
    weights: Array, features: CandidateFeatures, activations: Activations, candidate_count: int
) -> None:
    """Write the probabilities of the first `candidate_count` candidates to `activations.unit_outputs[0]`."""
    for unit in range(UNIT_COUNT):
        bias = weights[unit, _BIAS_COLUMN]
        for user_feature in range(USER_FEATURE_COUNT):
            column = CANDIDATE_FEATURE_COUNT + user_feature
            bias += weights[unit, column] * features.user_features[user_feature]
        activations.biases[unit] = bias
    biases = activations.biases
    for start in range(0, candidate_count, DOUBLE_VECTOR_WIDTH):
        scores = broadcast_double_vector(np.float32(0))
        for unit in range(0, UNIT_COUNT, _UNITS_PER_GROUP):
            first_sum = broadcast_double_vector(biases[unit])
            second_sum = broadcast_double_vector(biases[unit + 1])
            third_sum = broadcast_double_vector(biases[unit + 2])
            for feature in range(features.active_feature_count):
                values = load_double_vector(features.values, feature * MAX_CANDIDATES + start)
                first_sum = values * weights[unit, feature] + first_sum
                second_sum = values * weights[unit + 1, feature] + second_sum
                third_sum = values * weights[unit + 2, feature] + third_sum
            if unit:
                scores = _add_hidden_output(weights, activations, unit, start, first_sum, scores)
            else:
                scores = first_sum
            scores = _add_hidden_output(weights, activations, unit + 1, start, second_sum, scores)
            scores = _add_hidden_output(weights, activations, unit + 2, start, third_sum, scores)
        store_vector(activations.unit_outputs, start, scores)
    _apply_softmax(activations.unit_outputs[0], candidate_count)


@jit_inline
def _add_hidden_output(
    weights: Array, activations: Activations, unit: int, start: int, input_sums: Vector, scores: Vector
) -> Vector:
    """Store ReLU(`input_sums`) as the outputs of `unit` from candidate `start`. Return updated `scores`."""
    outputs = maximum(input_sums, broadcast_double_vector(np.float32(0)))
    store_vector(activations.unit_outputs, unit * MAX_CANDIDATES + start, outputs)
    return outputs * weights[unit, _OUTPUT_COLUMN] + scores


@jit_fastmath
def _apply_softmax(scores: Array, candidate_count: int) -> None:
    max_score = np.float32(-1e30)
    total = np.float32(0)
    for candidate in range(candidate_count):
        max_score = scores[candidate] if scores[candidate] > max_score else max_score
    for candidate in range(candidate_count):
        # Approximates exp(x) by (1 + x/n)**n, which compiles to SIMD; `math.exp` does not.
        power = 1 + max(scores[candidate] - max_score, _MIN_RELATIVE_SCORE) / _EXP_DIVISOR
        for _ in range(_EXP_SQUARING_COUNT):
            power *= power
        scores[candidate] = power
        total += scores[candidate]
    for candidate in range(candidate_count):
        scores[candidate] /= total


@jit_fastmath
def apply_adagrad_step(
    model: Model, features: CandidateFeatures, activations: Activations, candidate_count: int
) -> None:
    """Backpropagate `activations.score_gradients`, clip the gradient's norm, and update `model`."""
    gradients = activations.weight_gradients
    score_gradients = activations.score_gradients
    unit_gradients = activations.unit_gradients
    squared_norm = np.float32(1e-12)  # nonzero, because its root is a divisor
    padded_count = min(-(-candidate_count // _GRADIENT_PADDING) * _GRADIENT_PADDING, MAX_CANDIDATES)
    for candidate in range(candidate_count, padded_count):
        score_gradients[candidate] = 0
    for unit in range(UNIT_COUNT):
        outputs = activations.unit_outputs[unit]
        output_weight = model.weights[unit, _OUTPUT_COLUMN]
        bias_gradient = np.float32(0)
        output_gradient = np.float32(0)
        for candidate in range(padded_count):
            unit_gradients[candidate] = (
                score_gradients[candidate]
                if unit == 0
                else score_gradients[candidate] * output_weight * np.float32(outputs[candidate] > 0)
            )
            bias_gradient += unit_gradients[candidate]
            output_gradient += score_gradients[candidate] * outputs[candidate]
        for feature in range(features.active_feature_count):
            values = features.values[feature]
            feature_gradient = np.float32(0)
            for candidate in range(padded_count):
                feature_gradient += unit_gradients[candidate] * values[candidate]
            gradients[unit, feature] = feature_gradient
        for user_feature in range(USER_FEATURE_COUNT):
            user_gradient = bias_gradient * features.user_features[user_feature]
            gradients[unit, CANDIDATE_FEATURE_COUNT + user_feature] = user_gradient
        gradients[unit, _BIAS_COLUMN] = bias_gradient
        gradients[unit, _OUTPUT_COLUMN] = output_gradient if unit else 0
        for column in range(_COLUMN_COUNT):
            squared_norm += gradients[unit, column] * gradients[unit, column]

    model.step_count[0] += 1
    clipping_factor = np.float32(min(1.0, _MAX_GRADIENT_NORM / math.sqrt(squared_norm)))
    # The rate starts near 0.2 and falls as 1 / step_count, so that the average soon leaves the prior.
    averaging_rate = np.float32(max(4 / (model.step_count[0] + 20), _MIN_AVERAGING_RATE))
    for unit in range(UNIT_COUNT):
        for column in range(_COLUMN_COUNT):
            gradient = gradients[unit, column] * clipping_factor
            model.squared_gradient_sums[unit, column] = (
                model.squared_gradient_sums[unit, column] * _SQUARED_GRADIENT_DECAY
                + gradient * gradient
                + _SQUARED_GRADIENT_EPSILON
            )
            model.weights[unit, column] -= (
                _LEARNING_RATE * gradient / math.sqrt(model.squared_gradient_sums[unit, column])
            )
            model.averaged_weights[unit, column] += averaging_rate * (
                model.weights[unit, column] - model.averaged_weights[unit, column]
            )
