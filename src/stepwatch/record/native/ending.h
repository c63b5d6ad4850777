/* Tells the watcher of `stepwatch run` how its command ends, and waits for the closing report.
 *
 * No descriptor is held meanwhile, since the script could close it, or pass it on to a child.
 * All that tell_watcher() calls may be called in a signal handler.
 */
#include <poll.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

#define POLL_MS 50

static struct sockaddr_un watcher;
static socklen_t watcher_length;
static volatile pid_t watched_process;
static volatile sig_atomic_t was_signalled, is_impatient;

static void lose_patience(int Py_UNUSED(number))
{
    is_impatient = 1;
}

/* The script is over, so no signal may change its status now. Some end the wait. */
static void wait_for_report(int connection)
{
    static struct sigaction before[NSIG];
    for (int number = 1; number < NSIG; number++) {
        int ends_wait = number == SIGINT || number == SIGTERM || number == SIGQUIT;
        struct sigaction during = {.sa_handler = ends_wait ? lose_patience : SIG_IGN};
        sigaction(number, number == SIGCHLD ? NULL : &during, &before[number]);
    }
    while (!is_impatient && poll(&(struct pollfd){connection, POLLIN, 0}, 1, POLL_MS) <= 0) {
    }
    for (int number = 1; number < NSIG; number++)
        sigaction(number, &before[number], NULL);
}

/* `exit_code` is negative for a signal. */
static void tell_watcher(int exit_code, int waits)
{
    if (watched_process != getpid())
        return;
    watched_process = 0;
    int message[] = {exit_code, was_signalled};
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (connect(connection, (struct sockaddr *)&watcher, watcher_length) == 0 &&
        send(connection, message, sizeof message, MSG_NOSIGNAL) > 0 && waits)
        wait_for_report(connection);
    close(connection);
}

static PyObject *report_exit(PyObject *Py_UNUSED(module), PyObject *args)
{
    int status;
    if (!PyArg_ParseTuple(args, "i", &status))
        return NULL;
    tell_watcher(status & 0xff, 1);
    Py_RETURN_NONE;
}

static void on_interrupted_exit(void)
{
    tell_watcher(-SIGINT, 1);
}

static PyObject *expect_interrupt(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    Py_AtExit(on_interrupted_exit);
    Py_RETURN_NONE;
}

#ifdef __GLIBC__ /* no other library tells a handler the status */
static void on_normal_exit(int status, void *Py_UNUSED(unused))
{
    if (watched_process == getpid())
        fflush(NULL); /* which would come after the report */
    tell_watcher(status & 0xff, 1);
}

static PyObject *report_to(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    watcher.sun_family = AF_UNIX;
    snprintf(watcher.sun_path + 1, sizeof watcher.sun_path - 1, "%s", name);
    watcher_length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(watcher.sun_path + 1);
    watched_process = getpid();
    on_exit(on_normal_exit, NULL);
    Py_RETURN_NONE;
}
#endif
