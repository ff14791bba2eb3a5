#include "client.h"

typedef unsigned long long address;

const char *refusal(const char *function, int status)
{
	static char message[NAME_SIZE];

	snprintf(message, sizeof message, "%s: error %d", function, status);
	return message;
}

const char *cuda_start(void *library)
{
	int device;
	void *context;

	CHECK(cuInit, (unsigned), 0);
	CHECK(cuDeviceGet, (int *, int), &device, 0);
	CHECK(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
	CHECK(cuCtxSetCurrent, (void *), context);
	return NULL;
}

const char *cuda_allocate(void *library, size_t size)
{
	address memory;

	CHECK(cuMemAlloc_v2, (address *, size_t), &memory, size);
	return NULL;
}

const char *cuda_launch(void *library, const char *ptx)
{
	void *module, *kernel;
	address word;
	void *arguments[] = {&word};

	CHECK(cuModuleLoadData, (void **, const void *), &module, ptx);
	CHECK(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, "kernel");
	CHECK(cuMemAlloc_v2, (address *, size_t), &word, sizeof word);
	CHECK(cuLaunchKernel, (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **),
	      kernel, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL);
	CHECK(cuCtxSynchronize, (void));
	return NULL;
}
