// run_package FOLDER: runs the package there on the tensors in inputs.pt, and writes results.pt.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>

int main(int, char** arguments) try {
  const std::string folder = std::string(arguments[1]) + "/";
  if (dlsym(RTLD_DEFAULT, "Py_Initialize")) throw std::runtime_error("Python is loaded");
  std::ifstream file(folder + "inputs.pt", std::ios::binary);
  const c10::IValue saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& each : saved.toListRef()) inputs.push_back(each.toTensor());
  const std::vector<char> bytes = torch::jit::pickle_save(torch::inductor::AOTIModelPackageLoader(folder + "model.pt2").run(inputs));
  std::ofstream(folder + "results.pt", std::ios::binary).write(bytes.data(), bytes.size());
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
