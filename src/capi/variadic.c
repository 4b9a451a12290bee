/* Stable Rust cannot define a C-variadic function, so these format the text and hand it to Rust.
 * exports.rs gives them their public names. */

#include <stdarg.h>
#include <stdio.h>

enum { TEXT_SIZE = 1024 };

void weft_log_text(const void *provider, unsigned level, unsigned subsys, const char *func,
                   int line, const char *text);
int weft_param_define_text(const void *provider, const char *name, unsigned type, const char *help);

/* NULL for a missing or malformed format. Longer text is cut short. */
static const char *format_text(char text[TEXT_SIZE], const char *format, va_list arguments)
{
    return format && vsnprintf(text, TEXT_SIZE, format, arguments) >= 0 ? text : NULL;
}

void weft_log(const void *provider, unsigned level, unsigned subsys, const char *func, int line,
              const char *format, ...)
{
    char buffer[TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    const char *text = format_text(buffer, format, arguments);
    va_end(arguments);
    weft_log_text(provider, level, subsys, func, line, text);
}

int weft_param_define(const void *provider, const char *name, unsigned type, const char *format,
                      ...)
{
    char buffer[TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    const char *help = format_text(buffer, format, arguments);
    va_end(arguments);
    return weft_param_define_text(provider, name, type, help);
}
