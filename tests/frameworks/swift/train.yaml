model: model
template: dummy
torch_dtype: float32
fp16: false
check_model: false  # which would ask ModelScope
tuner_type: full
gradient_checkpointing: false
deepspeed: zero3

dataset: samples.jsonl
dataset_shuffle: false
train_dataloader_shuffle: false
dataloader_num_workers: 0

output_dir: saves
logging_steps: 1
disable_tqdm: true
save_strategy: "no"
report_to: none
swanlab_token: not-for-a-snapshot

ddp_backend: gloo
optim: sgd
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
num_train_epochs: 1
