#include <string.h>

/* cuda-bindings finds every function of the driver through this one. driver.py answers for it. */
void *(*resolve)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = strcmp(name, "cuGetProcAddress") ? resolve(name) : (void *)cuGetProcAddress_v2;
    return 0;
}
