"""The private functions that nodes of a traced graph call."""

import torch
from torch.autograd import grad_mode

set_grad_enabled = torch._C._set_grad_enabled
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast
enter_inference_mode, exit_inference_mode = grad_mode._enter_inference_mode, grad_mode._exit_inference_mode
enter_functional_grad = torch._C._functorch._grad_increment_nesting
get_data = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
log_api_usage = torch._C._log_api_usage_once

check_that, assert_that, assert_on_device = torch._check, torch._assert, torch._assert_async
CHECKS = (assert_that, assert_on_device, check_that, torch._check_is_size, torch._check_index, torch._check_value)
fused_encoder_layer = torch._transformer_encoder_layer_fwd
