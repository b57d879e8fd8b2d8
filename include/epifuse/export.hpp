// Everything is hidden in a shared build, except what carries EPIFUSE_API.
#pragma once

#if !defined(EPIFUSE_SHARED)
#define EPIFUSE_API
#elif !defined(_WIN32)
#define EPIFUSE_API __attribute__((visibility("default")))
#elif defined(EPIFUSE_BUILDING)
#define EPIFUSE_API __declspec(dllexport)
#else
#define EPIFUSE_API __declspec(dllimport)
#endif
