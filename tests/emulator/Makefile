# Sets up the emulator's environment, and builds its two libraries. `run` calls this.
PYTHON ?= python3
ROOT := ../..
BUILD ?= $(abspath $(ROOT)/build/cuda)
VENV ?= $(BUILD)/venv

# The stamp goes by content and not by time, so that several checkouts can share one environment.
DIGEST := $(firstword $(shell cat requirements.txt python/emulated_gpu.pth $(ROOT)/constraints.txt | cksum))
READY := $(VENV)/.ready-$(DIGEST)
SITE = $(wildcard $(VENV)/lib/python3*/site-packages)
HEADERS := $(wildcard *.h */*.h)
DRIVER_OBJECTS := $(patsubst %.cpp,$(BUILD)/objects/%.o,support.cpp $(wildcard cuda/*.cpp nccl/*.cpp))
OPERATORS_OBJECT := $(BUILD)/objects/kernels/operators.o

CXXFLAGS := -std=c++20 -O1 -fPIC -pthread -Wall -Wextra
CPPFLAGS = -I. $(addprefix -isystem $(SITE)/,nvidia/cu13/include nvidia/nccl/include \
  triton/backends/nvidia/include torch/include)

.PHONY: all
.DELETE_ON_ERROR:

# A make of its own, since SITE can be found only once the environment is there.
all: $(READY)
	@$(MAKE) $(BUILD)/libdriver.so $(BUILD)/liboperators.so

# Preloaded, it takes the place of CUDA's runtime and NCCL. Its soname makes it the driver too.
$(BUILD)/libdriver.so: $(DRIVER_OBJECTS)
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1 $^ -o $@

$(BUILD)/liboperators.so: $(OPERATORS_OBJECT)
	$(CXX) -shared $^ -L$(SITE)/torch/lib -ltorch_cpu -ltorch_cuda -lc10 -lc10_cuda -o $@

$(BUILD)/objects/%.o: %.cpp $(HEADERS) Makefile $(READY)
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) $(CPPFLAGS) -c $< -o $@

# constraints.txt pins the CPU tests' torch, which is another version.
$(READY):
	@echo "Setting up $(VENV). The first run takes a few minutes, and 6 GB." >&2
	@rm -f $(VENV)/.ready-*
	@$(PYTHON) -m venv $(VENV)
	@grep -v '^torch==' $(ROOT)/constraints.txt >$(VENV)/constraints.txt
	@$(VENV)/bin/pip install --constraint $(VENV)/constraints.txt --requirement requirements.txt \
	  --editable $(ROOT) >$(VENV)/pip.log 2>&1 || { \
	  tail -n 20 $(VENV)/pip.log; echo "pip has failed. All that it said is in $(VENV)/pip.log"; exit 1; }
	@cp python/emulated_gpu.pth $(VENV)/lib/python3*/site-packages
	@touch $@
