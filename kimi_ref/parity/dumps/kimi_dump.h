/* kimi_dump.h: write a dump for `kimi-ref diff` from C99 or C++. MIT licence.
 *
 *     kimi_dump dump;
 *     kimi_dump_open(&dump, "dump");
 *     for (int t = 0; t < tokens; t++) {
 *         kimi_dump_i32(&dump, &ids[t], 1, "input_ids");
 *         for (int l = 0; l < layers; l++) {
 *             ...
 *             kimi_dump_f32(&dump, x, width, "model.layers.%d", l);
 *         }
 *         kimi_dump_f32(&dump, logits, vocabulary, "logits");
 *     }
 *     if (kimi_dump_close(&dump) != 0) return 1;
 *
 * Each call appends `count` values to the file <folder>/<name>.<type>, little-endian and with no
 * header. The name is a printf format; `kimi-ref taps CHECKPOINT` lists the names and widths.
 * Append each tap's rows in the order of the tokens, one row at a time or many. For a batch, write
 * one sequence after the other, and the number of sequences as "batch_size".
 *
 * A run never adds to an earlier one: opening a folder removes the files that this header wrote
 * there, which it lists in <folder>/.kimi_dump. Other files stay, unless you write their names.
 * A dump that was not closed is not judged, so a run that crashes cannot pass on its first taps.
 *
 * Every function returns 0, or -1 after it has printed the cause to stderr. Once one has failed,
 * all later ones do, so it is enough to check kimi_dump_close. Use a dump from one thread at a
 * time, and give each rank a folder of its own.
 */
#ifndef KIMI_DUMP_H
#define KIMI_DUMP_H

#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <direct.h>
#define KIMI_DUMP_MKDIR(path) _mkdir(path)
#else
#include <sys/stat.h>
#define KIMI_DUMP_MKDIR(path) mkdir(path, 0777)
#endif

#define KIMI_DUMP_MAX_FOLDER 1024
#define KIMI_DUMP_MAX_NAME 256
#define KIMI_DUMP_MAX_PATH (KIMI_DUMP_MAX_FOLDER + KIMI_DUMP_MAX_NAME + 8)
#define KIMI_DUMP_INDEX ".kimi_dump"
#define KIMI_DUMP_OPEN_MARK ".kimi_dump_open"

typedef struct {
    char folder[KIMI_DUMP_MAX_FOLDER];
    char *files; /* those of this run, each between two newlines */
    int failed;
} kimi_dump;

/* Names that end in an underscore are this header's own. */

static inline int kimi_dump_fail_(kimi_dump *dump, const char *what, const char *cause) {
    fprintf(stderr, "kimi_dump: %s: %s\n", what, cause);
    dump->failed = 1;
    return -1;
}

/* Write `count` values of `size` bytes each to one file of the folder. */
static inline int kimi_dump_write_(kimi_dump *dump, const char *name, const char *mode,
                                   const void *values, size_t size, size_t count) {
    const uint16_t one = 1;
    const unsigned char *bytes = (const unsigned char *)values;
    char path[KIMI_DUMP_MAX_PATH];
    FILE *file;
    size_t n;
    int failed;

    snprintf(path, sizeof path, "%s/%s", dump->folder, name);
    if (!(file = fopen(path, mode))) return kimi_dump_fail_(dump, path, strerror(errno));
    if (*(const unsigned char *)&one) {
        if (count) fwrite(bytes, size, count, file);
    } else { /* a big-endian machine: reverse each value's bytes */
        for (n = 0; n < size * count; n++) putc(bytes[n ^ (size - 1)], file);
    }
    failed = ferror(file);
    if (fclose(file) != 0 || failed) return kimi_dump_fail_(dump, path, strerror(errno));
    return 0;
}

static inline int kimi_dump_append_(kimi_dump *dump, const void *values, size_t size, size_t count,
                                    const char *suffix, const char *format, va_list arguments) {
    char name[KIMI_DUMP_MAX_NAME], line[KIMI_DUMP_MAX_NAME + 2], *files;
    int length;

    if (dump->failed) return -1;
    if (!dump->files) return kimi_dump_fail_(dump, format, "the dump is not open");
    length = vsnprintf(name, sizeof name, format, arguments);
    if (length < 1 || (size_t)length + strlen(suffix) >= sizeof name || strpbrk(name, "/\\\n"))
        return kimi_dump_fail_(dump, format, "the name is empty, too long, or holds a slash");
    strcat(name, suffix);
    snprintf(line, sizeof line, "\n%s\n", name);
    if (strstr(dump->files, line)) return kimi_dump_write_(dump, name, "ab", values, size, count);

    /* This run's first rows of the tap: list its file, and start that afresh. */
    files = (char *)realloc(dump->files, strlen(dump->files) + strlen(line));
    if (!files) return kimi_dump_fail_(dump, name, "out of memory");
    dump->files = strcat(files, line + 1);
    if (kimi_dump_write_(dump, KIMI_DUMP_INDEX, "ab", line + 1, 1, strlen(line + 1))) return -1;
    return kimi_dump_write_(dump, name, "wb", values, size, count);
}

static inline int kimi_dump_remove_earlier_run_(kimi_dump *dump) {
    char name[KIMI_DUMP_MAX_NAME + 2], path[KIMI_DUMP_MAX_PATH];
    FILE *index;

    snprintf(path, sizeof path, "%s/%s", dump->folder, KIMI_DUMP_INDEX);
    if ((index = fopen(path, "rb"))) {
        while (!dump->failed && fgets(name, sizeof name, index)) {
            name[strcspn(name, "\r\n")] = '\0';
            if (!name[0] || strpbrk(name, "/\\")) continue;
            snprintf(path, sizeof path, "%s/%s", dump->folder, name);
            if (remove(path) != 0 && errno != ENOENT) kimi_dump_fail_(dump, path, strerror(errno));
        }
        fclose(index);
    }
    return dump->failed ? -1 : kimi_dump_write_(dump, KIMI_DUMP_INDEX, "wb", "", 1, 0);
}

/* Start a dump in `folder`, which is made, with its parents, if it does not exist. */
static inline int kimi_dump_open(kimi_dump *dump, const char *folder) {
    size_t n, length = strlen(folder);

    memset(dump, 0, sizeof *dump);
    if (length < 1 || length >= sizeof dump->folder)
        return kimi_dump_fail_(dump, folder, "the folder's name is empty or too long");
    for (n = 0; n < length; n++) {
        dump->folder[n] = folder[n];
        /* If this fails, so does the first write, which says why. */
        if (n + 1 == length || folder[n + 1] == '/') (void)KIMI_DUMP_MKDIR(dump->folder);
    }
    if (!(dump->files = (char *)malloc(2))) return kimi_dump_fail_(dump, folder, "out of memory");
    strcpy(dump->files, "\n");
    if (kimi_dump_write_(dump, KIMI_DUMP_OPEN_MARK, "wb", "", 1, 0)) return -1;
    return kimi_dump_remove_earlier_run_(dump);
}

/* End a dump, and say whether all of it was written. */
static inline int kimi_dump_close(kimi_dump *dump) {
    char path[KIMI_DUMP_MAX_PATH];

    snprintf(path, sizeof path, "%s/%s", dump->folder, KIMI_DUMP_OPEN_MARK);
    if (dump->files && !dump->failed && remove(path) != 0)
        kimi_dump_fail_(dump, path, strerror(errno));
    free(dump->files);
    dump->files = NULL;
    return dump->failed ? -1 : 0;
}

#define KIMI_DUMP_DEFINE_(type, element, size)                                                 \
    static inline int kimi_dump_##type(kimi_dump *dump, const element *values, size_t count,   \
                                       const char *name, ...) {                                \
        va_list arguments;                                                                     \
        int status;                                                                            \
        va_start(arguments, name);                                                             \
        status = kimi_dump_append_(dump, values, size, count, "." #type, name, arguments);     \
        va_end(arguments);                                                                     \
        return status;                                                                         \
    }

/* int kimi_dump_<type>(kimi_dump *dump, const <element> *values, size_t count, name, ...) */
KIMI_DUMP_DEFINE_(f64, double, 8)
KIMI_DUMP_DEFINE_(f32, float, 4)
KIMI_DUMP_DEFINE_(bf16, void, 2) /* your own 16-bit type */
KIMI_DUMP_DEFINE_(f16, void, 2)
KIMI_DUMP_DEFINE_(i32, int32_t, 4)
KIMI_DUMP_DEFINE_(i64, int64_t, 8)

#endif /* KIMI_DUMP_H */
