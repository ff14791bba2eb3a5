/*
 * cuda-check is linked with -lcuda. It loads a module, and prints which simulated libcuda did that.
 * With --hold SECONDS it keeps using its context, which fails once its MPS daemon has gone.
 * With MIB after that it first allocates so much, and with busy after that it keeps running a kernel.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern const char nvidia_sim_version[];
int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuModuleLoadData(void **module, const void *image);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(unsigned long long *memory, size_t size);
int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
		   unsigned shared, void *stream, void **arguments, void **extra);

static void leave(int signal)
{
	_exit(0);
}

static int hold(double seconds, size_t mebibytes, void *kernel)
{
	unsigned long long memory;
	int status = mebibytes ? cuMemAlloc_v2(&memory, mebibytes << 20) : 0;

	for (long ticks = seconds * 10; !status && ticks > 0; ticks--) {
		usleep(100000);
		status = kernel ? cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&memory}, NULL) : cuCtxSynchronize();
	}
	return status;
}

int main(int argc, char **argv)
{
	void *context, *module;
	int version, status, holds = argc >= 3 && argc <= 5 && !strcmp(argv[1], "--hold");

	if (argc > 1 && !holds) {
		fputs("usage: cuda-check [--hold SECONDS [MIB [busy]]]\n", stderr);
		return 2;
	}
	if (holds)
		signal(SIGTERM, leave);
	if ((status = cuInit(0)) || (status = cuDriverGetVersion(&version)) || (status = cuDevicePrimaryCtxRetain(&context, 0)) ||
	    (status = cuCtxSetCurrent(context)) || (status = cuModuleLoadData(&module, "")) ||
	    (holds && (status = hold(atof(argv[2]), argc > 3 ? atoll(argv[3]) : 0, argc > 4 ? module : NULL)))) {
		printf("CUDA error %d\n", status);
		return 1;
	}
	if (holds)
		puts("held");
	else
		printf("libcuda %s, CUDA %d\n", nvidia_sim_version, version);
	return 0;
}
