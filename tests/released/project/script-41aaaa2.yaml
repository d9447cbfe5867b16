command: python train.py
gpu: t4
survey_timeout: 30
