// The whole C++ API. context.hpp has the rules that every call follows.
#pragma once

#include "epifuse/elementwise.hpp"
#include "epifuse/linear.hpp"
#include "epifuse/norm_conv1d.hpp"
#include "epifuse/timestep_embedding.hpp"
