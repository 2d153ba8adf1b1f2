"""The programs behind `tilec.ops`. They use only the public language, so each can be copied and changed."""
