#include <math.h>
#include <stdint.h>

void mish(const float *x, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float softplus = fmaxf(x[i], 0.0f) + log1pf(expf(-fabsf(x[i])));
        out[i] = x[i] * tanhf(softplus);
    }
}
