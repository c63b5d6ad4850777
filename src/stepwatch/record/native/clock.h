/* The monotonic clock, or the one that a test has put in its place. */
#ifdef _WIN32
#include <windows.h>
#else
#include <time.h>
#endif

RARE static int64_t fake_now(void)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *time = PyObject_CallNoArgs(hooks[CLOCK]);
    int64_t ns = time ? PyLong_AsLongLong(time) : 0;
    Py_XDECREF(time);
    PyErr_Restore(type, value, traceback);
    return ns;
}

static inline int64_t real_now(void)
{
#ifdef _WIN32
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 +
           ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
#else
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
#endif
}

static inline int64_t now(void)
{
    return hooks[CLOCK] ? fake_now() : real_now();
}
