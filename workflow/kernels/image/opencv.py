"""Import OpenCV, with an error that says how to repair a missing, broken or old install."""

from workflow.errors import WorkflowError

__all__ = ["cv2"]

try:
    import cv2

    # New in 4.11. Uninstalling one of two OpenCV packages also leaves a cv2 without it.
    _ = cv2.IMREAD_COLOR_RGB
except (ImportError, AttributeError) as error:
    raise WorkflowError(
        f"OpenCV is missing, broken or older than 4.11 ({error}). Its packages share their files, "
        "so run `pip uninstall -y opencv-python opencv-python-headless`, and then `pip install "
        "opencv-python-headless`."
    ) from error
