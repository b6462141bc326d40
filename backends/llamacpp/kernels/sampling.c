// The commonest draw, as `QuickDraw` in backends/engine/sampler.py describes it.

#include "shared.h"

enum { RUN = 256 };

INLINE __m256 weights_at(const float *scores, int at, int count, float best, float sharpness) {
    __m256 values = _mm256_set1_ps(-INFINITY);
    if (at + 8 <= count) values = _mm256_loadu_ps(scores + at);
    else memcpy(&values, scores + at, (count - at) * sizeof(float));
    return exponential((values - best) * sharpness);
}

// The weight in one run of tokens, counting only those that outweigh `floor`.
INLINE float run_weight(const float *scores, int run, int count, float best, float sharpness, float floor) {
    __m256 sum = {0};
    for (int at = run * RUN; at < least(count, (run + 1) * RUN); at += 8) {
        __m256 weights = weights_at(scores, at, count, best, sharpness);
        sum += _mm256_and_ps(weights, _mm256_cmp_ps(weights, _mm256_set1_ps(floor), _CMP_GT_OQ));
    }
    return sum_of(sum);
}

int hearthgate_draw(const float *scores, int count, int best, float temperature, float top_p,
                    float min_p, double point) {
    int runs = (count + RUN - 1) / RUN, run = 0, token = -1;
    float top = scores[best], sharpness = 1 / temperature, weights[runs], weight = 0;
    double total = 0, heavier = 0;
    for (int r = 0; r < runs; r++) total += weights[r] = run_weight(scores, r, count, top, sharpness, 0);
    for (point *= total; run < runs - 1 && point >= weights[run]; run++) point -= weights[run];
    for (int at = run * RUN; at < least(count, (run + 1) * RUN) && point >= 0; at += 8) {
        __m256 eight = weights_at(scores, at, count, top, sharpness);
        for (int i = 0; i < 8 && point >= 0; i++) token = at + i, point -= weight = eight[i];
    }
    // Rounding can leave the point past the end.
    if (point >= 0 || weight < min_p) return -1;
    if (top_p == 1 || weight == 1) return token;
    for (int r = 0; r < runs; r++)
        if (weights[r] > weight) heavier += run_weight(scores, r, count, top, sharpness, weight);
    return heavier < top_p * total ? token : -1;
}
