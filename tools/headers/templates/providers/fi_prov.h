// What a provider exports, and its parameters. See fi_provider(3).

#include <stdio.h>

#include <rdma/fabric.h>

@types prov

// The library loads the files that end in this suffix, and calls the function below in each.
#define FI_LIB_EXTENSION "so"
#define FI_LIB_SUFFIX "fi." FI_LIB_EXTENSION
#define FI_EXT_INI __attribute__((visibility("default"))) struct fi_provider *fi_prov_ini(void)

int fi_param_define(const struct fi_provider *provider, const char *param_name, enum fi_param_type type, const char *help_string_fmt, ...);
int fi_param_get(struct fi_provider *provider, const char *param_name, void *value);

static inline int fi_param_get_str(struct fi_provider *provider, const char *param_name, char **value) {
  return fi_param_get(provider, param_name, value);
}

static inline int fi_param_get_int(struct fi_provider *provider, const char *param_name, int *value) {
  return fi_param_get(provider, param_name, value);
}

static inline int fi_param_get_bool(struct fi_provider *provider, const char *param_name, int *value) {
  return fi_param_get(provider, param_name, value);
}

static inline int fi_param_get_size_t(struct fi_provider *provider, const char *param_name, size_t *value) {
  return fi_param_get(provider, param_name, value);
}

// Extensions: these act like exporting the variable, without touching the environment.
// See fi_param_set(3).
int fi_param_set(const struct fi_provider *provider, const char *param_name, const char *value);

static inline int fi_param_set_str(const struct fi_provider *provider, const char *param_name, const char *value) {
  return fi_param_set(provider, param_name, value);
}

static inline int fi_param_set_bool(const struct fi_provider *provider, const char *param_name, int value) {
  return fi_param_set(provider, param_name, value ? "1" : "0");
}

static inline int fi_param_set_int(const struct fi_provider *provider, const char *param_name, int value) {
  char text[sizeof("-2147483648")];
  snprintf(text, sizeof(text), "%d", value);
  return fi_param_set(provider, param_name, text);
}

static inline int fi_param_set_size_t(const struct fi_provider *provider, const char *param_name, size_t value) {
  char text[sizeof("18446744073709551615")];
  snprintf(text, sizeof(text), "%zu", value);
  return fi_param_set(provider, param_name, text);
}
