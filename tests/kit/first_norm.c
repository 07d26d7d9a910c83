/* The first two steps of a port in C: first_norm KIT PROBE PREFIX EPS
 *
 * It reads a kit's checkpoint and a probe's ids, and dumps the embedding and the first norm.
 */
#include <math.h>

#include "kimi_dump.h"

static char *read_file(const char *path, long *size) {
    FILE *file = fopen(path, "rb");
    char *bytes;
    if (!file) perror(path), exit(2);
    fseek(file, 0, SEEK_END);
    *size = ftell(file);
    rewind(file);
    bytes = calloc(*size + 1, 1);
    if (fread(bytes, 1, *size, file) != (size_t)*size) exit(2);
    fclose(file);
    return bytes;
}

/* A bfloat16 tensor of a safetensors file, and the size of its first axis. */
static const uint16_t *tensor(const char *file, const char *prefix, const char *name, int *rows) {
    char key[256];
    const char *entry;
    uint64_t header;
    memcpy(&header, file, 8);
    snprintf(key, sizeof key, "\"%s%s\"", prefix, name);
    if (!(entry = strstr(file + 8, key))) fprintf(stderr, "no %s\n", key), exit(2);
    *rows = atoi(strchr(strstr(entry, "\"shape\""), '[') + 1);
    return (const uint16_t *)(file + 8 + header +
                              atol(strchr(strstr(entry, "\"data_offsets\""), '[') + 1));
}

static float widen(uint16_t bfloat16) {
    uint32_t bits = (uint32_t)bfloat16 << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

int main(int argc, char **argv) {
    char path[1024];
    long size;
    int vocabulary, width;
    kimi_dump dump;
    if (argc != 5) return 2;
    const char *kit = argv[1], *probe = argv[2], *prefix = argv[3];
    const float eps = strtof(argv[4], NULL);

    snprintf(path, sizeof path, "%s/checkpoint/model.safetensors", kit);
    const char *weights = read_file(path, &size);
    const uint16_t *table = tensor(weights, prefix, "model.embed_tokens.weight", &vocabulary);
    const uint16_t *gain = tensor(weights, prefix, "model.layers.0.input_layernorm.weight", &width);
    snprintf(path, sizeof path, "%s/probes/%s/inputs/input_ids.i32", kit, probe);
    const int32_t *ids = (const int32_t *)read_file(path, &size);
    float *x = malloc(width * sizeof *x);

    snprintf(path, sizeof path, "%s/dumps/%s", kit, probe);
    kimi_dump_open(&dump, path);
    for (long t = 0; t < size / 4; t++) {
        float squares = 0;
        for (int n = 0; n < width; n++) {
            x[n] = widen(table[(long)ids[t] * width + n]);
            squares += x[n] * x[n];
        }
        kimi_dump_f32(&dump, x, width, "%smodel.embed_tokens", prefix);
        const float scale = 1 / sqrtf(squares / width + eps);
        for (int n = 0; n < width; n++) x[n] = x[n] * scale * widen(gain[n]);
        kimi_dump_f32(&dump, x, width, "%smodel.layers.%d.input_layernorm", prefix, 0);
    }
    return kimi_dump_close(&dump) != 0;
}
